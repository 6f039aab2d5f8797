"""Finds a rule by experiment."""
