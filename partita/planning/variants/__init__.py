"""Plans one model at several sets of sizes, over one placement of its weights."""
