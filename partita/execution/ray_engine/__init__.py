"""Runs a bundle on Ray, with an actor for each device instance. Needs the `ray` extra."""
