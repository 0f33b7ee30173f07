"""Decides whether a candidate replaces the baseline, on labels that no search has seen."""
