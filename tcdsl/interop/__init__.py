"""An adapter for each framework, which `api.frameworks` imports when it first sees one of the framework's arrays."""
