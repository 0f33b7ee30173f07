"""adv-ICL, by Do et al."""
