"""Results as people read them: text, tables, figures and pages."""
