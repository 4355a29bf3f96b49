"""Lowering for GPUs: a scheduled kernel becomes launches of code that every thread runs."""
