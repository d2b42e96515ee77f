"""Turns a decoder whose cache grows into one whose cache has a fixed length. Start reading at `fix_cache.py`."""
