"""Time edgecdl, alone and beside what people write by hand."""
