"""Checks rules by experiment. Each folder uses only those before it in this order:
oracle, simulator, infer, verify, job.
"""
