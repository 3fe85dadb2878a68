"""Time edgecdl beside what people write by hand."""
