"""Conditions on a plan that fail a build."""
