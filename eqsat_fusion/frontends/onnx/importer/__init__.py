"""What converters work with: scopes, folding, bodies, and the ops that stay opaque."""
