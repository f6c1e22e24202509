"""Readers and writers of what users type: job options, scripts, host lists."""
