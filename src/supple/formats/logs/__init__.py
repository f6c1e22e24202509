"""Readers of workloads: the jobs that a machine was given, and how long each ran."""
