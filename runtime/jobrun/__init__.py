"""Binds a job to a Runtime, runs it and verifies it."""
