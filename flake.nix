{
  description = "Linear attention and MLA kernels for the Hugging Face Hub";

  inputs.kernel-builder.url = "github:huggingface/kernels";

  # A flake cannot see git-ignored files, so build from the tree that scripts/export.py writes.
  outputs =
    { self, kernel-builder }:
    kernel-builder.lib.genKernelFlakeOutputs {
      inherit self;
      path = ./.;
    };
}
