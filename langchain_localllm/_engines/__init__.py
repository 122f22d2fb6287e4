"""One folder and one `EngineSpec` for each engine. Importing a spec loads no engine."""
