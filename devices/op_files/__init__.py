"""Reads the operator lists that vendors publish: plain lists, and tables in Markdown or CSV.

No two vendors write them alike, so the reader goes by words and not by positions. It works in three steps:

- `tables` finds the tables, each with the headings and the text that introduce it.
- `columns` decides what each column is for, from its header and its cells, and so whether a row says yes or no.
- `op_lists` drives those, keeps the tables that are about ONNX, and collects the operators.

`vocabulary` has the words that all of them look for. A wrong yes gives pieces that don't load, and a wrong no only a
slower plan. So a row that is unclear grants nothing, and the user is warned of it.
"""
