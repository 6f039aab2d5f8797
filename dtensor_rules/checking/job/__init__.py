"""Checks on real ranks: inside a job, and in a distributed test."""
