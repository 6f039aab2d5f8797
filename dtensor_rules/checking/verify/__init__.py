"""Checks all that a rule allows, and names the cure for what fails."""
