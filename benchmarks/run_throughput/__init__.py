"""How much of a fast backend a run uses, and what that costs live requests."""
