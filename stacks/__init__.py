"""The stacks. Each hands the settings to `sagetext.app`. Add your own resources after that."""
