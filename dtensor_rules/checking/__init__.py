"""Checks rules by experiment. Each folder uses only those before it in this order:
child, oracle, simulator, infer, verify, job.
"""
