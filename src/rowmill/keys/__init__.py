"""Keyed state: the stored table, and the steps that use it."""
