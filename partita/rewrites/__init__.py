"""Writes nodes with other operators: the rules, their check, and choosing among them."""
