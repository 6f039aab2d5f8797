"""Rules and fused ops for other people's libraries. Each module needs its library."""
