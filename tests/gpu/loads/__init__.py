"""Loading one model both ways, deferred and ordinary, to compare the two."""
