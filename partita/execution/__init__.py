"""Runs, verifies and profiles bundles."""
