"""The conversions that an export can apply. Each makes a lazy Source out of another."""
