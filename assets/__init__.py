"""The bundled demonstration model."""
