"""The bundled recipes, as YAML."""
