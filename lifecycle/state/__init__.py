"""What a fold over the journal knows: named tables, each owned by one module."""
