"""The Modelfile, which gives Ollama a GGUF file and a Go template, and its test in Ollama."""
