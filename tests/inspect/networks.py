"""A small residual network whose nodes are named as PyTorch names them."""

from tests.support import normal, parse


def residual_network(blocks=3, width=4, named=True):
    lines, weights, names = [], {"head.weight": normal(width, 2)}, []
    for i in range(blocks):
        weights |= {
            f"blocks.{i}.{n}.weight": normal(width, width, seed=2 * i + k) / width
            for k, n in enumerate(("up", "down"))
        }
        lines.append(f"""u{i} = MatMul(x{i}, "blocks.{i}.up.weight") t{i} = Tanh(u{i}) s{i} = Shape(t{i})
            d{i} = MatMul(t{i}, "blocks.{i}.down.weight")
            r{i} = Reshape(d{i}, s{i}) x{i + 1} = Add(x{i}, r{i})""")
        names += [
            f"/blocks.{i}/{name}" for name in ("up/MatMul", "Tanh", "Shape", "down/MatMul", "Reshape", "Add")
        ]
    lines.append(f'flat = Reshape(x{blocks}, s0) y = MatMul(flat, "head.weight")')
    body = "\n".join(lines)
    for k, name in enumerate(weights):  # older parsers take no quoted names
        body = body.replace(f'"{name}"', f"w{k}")
    model = parse(f"net (float[N, {width}] x0) => (y) {{ {body} }}", **weights)
    for node, name in zip(model.graph.node, [*names, "/Reshape", "/head/MatMul"]):
        node.name = name if named else ""
        node.input[:] = [list(weights)[int(x[1:])] if x[0] == "w" else x for x in node.input]
    return model
