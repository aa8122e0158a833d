"""The dtype-bridge command."""
