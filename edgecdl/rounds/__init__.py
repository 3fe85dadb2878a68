"""One round, in memory: hold out, train, measure, gate, consolidate. No I/O."""
