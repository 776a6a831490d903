"""Devices compile and run plans. Tuned choices reach them as data."""
