"""PIAST, by Batorski and Swoboda."""
