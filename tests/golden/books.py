"""Puts a copy of a golden book on a store, with the clock at which it was left."""

import json
import shutil
from pathlib import Path


class Golden:
    def __init__(self, name):
        self.path = Path(__file__).with_name(name)
        self.expected = json.loads((self.path / "expected.json").read_text("utf-8"))

    def copied(self, store, place, tmp_path):
        """Returns its location."""
        copy = shutil.copytree(self.path, tmp_path / "golden", copy_function=shutil.copyfile)
        if store == "files":
            return str(copy / "book")
        if store == "sqlite":
            return "sqlite:///" + str(copy / "book.sqlite").lstrip("/")
        import psycopg

        url = place(store).rpartition("&book=")[0]
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("SET check_function_bodies = off")
            connection.execute((copy / "book.sql").read_text("utf-8"))
        return f"{url}&book=golden"

    def set(self, clock):
        clock.step(self.expected["clock"] - clock.now)
        return clock
