"""Turns a bundle into files that a stock runtime loads, with none of Partita there."""
