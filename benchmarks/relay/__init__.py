"""The relay compared with other gateways, each on one core, against a mock backend."""
