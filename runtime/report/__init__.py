"""A run's history as tables, JSON and explanations."""
