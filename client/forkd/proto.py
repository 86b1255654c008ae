"""The messages of proto/api.proto and of the files that it imports."""

from importlib import resources

from google.protobuf import descriptor_pool
from google.protobuf.internal import builder

# This is what protoc's own output does, but that refuses to load under any protobuf older than the protoc that made it.
DESCRIPTOR = descriptor_pool.DescriptorPool().AddSerializedFile(
    resources.files("forkd").joinpath("schema.binpb").read_bytes()
)
builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
