"""Descriptions of the machine."""
