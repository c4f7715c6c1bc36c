"""From labelled tiles and a Model to an Audit."""
