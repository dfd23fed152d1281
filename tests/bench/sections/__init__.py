"""The sections of the report. Each is a function of the plan that prints its tables."""
