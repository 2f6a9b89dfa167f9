import json

SMALL = ["--latents", 16]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def contents(folder, pattern="*"):
    return {path.name: path.read_bytes() for path in sorted(folder.glob(pattern))}


def shards(folder):
    return contents(folder, "shard-*.safetensors")
