"""The calls of a book, each written once for threads and for asyncio."""
