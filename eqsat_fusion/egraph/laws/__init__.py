"""The laws of linear maps, selections and repetitions, applied where an estimate says they pay."""
