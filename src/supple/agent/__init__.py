"""Runs and contains the processes of jobs on one node."""
