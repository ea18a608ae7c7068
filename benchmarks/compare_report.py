"""The tables and the plot of benchmarks.compare."""

from statistics import geometric_mean

from benchmarks.workloads import ITERATIONS, WORKLOADS

BEGIN, END = "<!-- benchmarks.compare: begin -->", "<!-- benchmarks.compare: end -->"
LIBRARIES = {"daskkm": "daskkm", "scikit-learn": "scikit-learn", "faiss": "FAISS", "dask-ml": "dask-ml"}
TITLES = {
    "iterations": f"{ITERATIONS} iterations and labels, from the given start",
    "fit": f"Seeding, {ITERATIONS} iterations and labels",
}
MIXED_RUNS = "†"


def latest(records, section):
    """By (workload, variant, peer)."""
    return {(r["workload"], r["variant"], r["peer"]): r for r in records if r["section"] == section}


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


FORMATS = {
    "peak_bytes": lambda value: f"{value / 1e6:,.0f}",
    "inertia": lambda value: f"{value:#.7g}",
    "wrong_labels": lambda value: f"{value:,}",
    "n_iter": str,
    "rechecked_share": lambda value: f"{value:.3%}",
}


def cell(record, field="seconds"):
    if record and field in record:
        return FORMATS.get(field, figure)(record[field])
    return record.get("failure", "") if record and field == "seconds" else ""


def quotient(top, bottom, field="seconds"):
    """The ratio, and a mark if its two times come from different runs. None unless both were measured."""
    if not (top and bottom and field in top and field in bottom):
        return None
    return top[field] / bottom[field], "" if top["run"] == bottom["run"] else MIXED_RUNS


def times(ratio):
    return f"{ratio[0]:.2f}×{ratio[1]}" if ratio else ""


def table(header, rows):
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *(row for row in rows if any(row[1:]))]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def workloads_of(found):
    return [name for name in WORKLOADS if any(key[0] == name for key in found)]


def in_memory(records, section):
    found = latest(records, section)
    if not found:
        return []
    names = workloads_of(found)

    def across(peer):
        return [found.get((name, "", peer)) for name in names]

    def rows(field, prefix=""):
        return [
            [prefix + title, *(cell(r, field) for r in across(peer))] for peer, title in LIBRARIES.items()
        ]

    if section == "iterations":
        rival, notes = "the faster of scikit-learn and FAISS", "FAISS is told to use all rows."
        pairs = zip(across("scikit-learn"), across("faiss"), strict=True)
        rivals = [
            min(pair, key=lambda r: (r or {}).get("seconds", float("inf"))) if all(pair) else None
            for pair in pairs
        ]
        shares = map(quotient, across("floor"), across("daskkm"))
        extra = [
            ["Floor without pruning", *map(cell, across("floor"))],
            ["Floor ÷ daskkm", *(f"{share[0]:.0%}{share[1]}" if share else "" for share in shares)],
            ["daskkm's rows rechecked", *(cell(r, "rechecked_share") for r in across("daskkm"))],
        ]
        if floors := list(filter(None, across("floor"))):
            notes += (
                f" The floor is Lloyd's arithmetic or its reads, whichever takes longer, at rates measured"
                f" before each workload (up to {max(r['flops'] for r in floors) / 1e9:.0f} GFLOP/s and"
                f" {max(r['bandwidth'] for r in floors) / 1e9:.0f} GB/s). Pruning can go under it."
            )
    else:
        rival, rivals = "scikit-learn", across("scikit-learn")
        gaps = (quotient(*pair, "inertia") for pair in zip(across("daskkm"), rivals, strict=True))
        extra = [
            *rows("seeding_seconds", "Seeding alone: "),
            ["daskkm's inertia against scikit-learn's", *(f"{g[0] - 1:+.3%}" if g else "" for g in gaps)],
        ]
        notes = "daskkm and scikit-learn seed by greedy k-means++."
        for peer, method in (("faiss", "random rows"), ("dask-ml", "k-means‖")):
            notes += f" {LIBRARIES[peer]} seeds by {method}." if any(across(peer)) else ""

    ratios = list(map(quotient, rivals, across("daskkm")))
    if known := [ratio[0] for ratio in ratios if ratio]:
        notes += f" The speed-up is over {rival}: {geometric_mean(known):.2f}× as a geometric mean"
        notes += f" of {len(known)}, and {min(known):.2f}× at the least."
    speed = [*rows("seconds"), ["**Speed-up**", *map(times, ratios)], *extra]
    parts = [f"### {TITLES[section]}", table(["Seconds", *names], speed), notes]
    parts.append(table(["Peak MB beyond the input, labels included", *names], rows("peak_bytes")))
    parts.append(table(["Inertia a row, in float64", *names], rows("inertia")))
    parts.append(table(["Wrong labels", *names], rows("wrong_labels")))
    early = [r for r in found.values() if r.get("n_iter", ITERATIONS) < ITERATIONS]
    if early:
        stops = (f"{LIBRARIES[r['peer']]} on {r['workload']} after {r['n_iter']}" for r in early)
        parts.append(f"Stopped early: {', '.join(stops)}.")
    return parts


def hard_data(records):
    found = latest(records, "hard-data")
    if not found:
        return []
    names, costs, errors = workloads_of(found), [], []
    for peer, title in LIBRARIES.items():
        centred = [found.get((name, "centred", peer)) for name in names]
        for variant, label in (("offset", "moved by 1,000"), ("two-groups", "two groups 10,000 apart")):
            moved = [found.get((name, variant, peer)) for name in names]
            costs.append([f"{title}, {label}", *map(times, map(quotient, moved, centred))])
            errors.append([f"{title}, {label}", *(cell(r, "wrong_labels") for r in moved)])
    return [
        "### Data far from the origin",
        table(["Time ÷ that on centred data", *names], costs),
        table(["Wrong labels", *names], errors),
    ]


def out_of_core(records):
    found, rows = latest(records, "out-of-core"), []
    for (name, codec, peer), record in found.items():
        ratio = quotient(found.get((name, codec, "dask-ml")), record) if peer == "daskkm" else None
        others = (cell(record, field) for field in ("peak_bytes", "inertia", "wrong_labels"))
        rows.append([peer, codec, cell(record), times(ratio), *others])
    header = ["", "Codec", "Seconds", "Speed-up", "Largest worker, MB", "Inertia a row", "Wrong labels"]
    about = "5 iterations and labels of k256-d128 from a Zarr store, on two one-thread workers of 1 GB."
    return ["### Out of core", about, table(header, rows)] if rows else []


def scaling(records):
    found, field = latest(records, "scaling"), "later_iterations_seconds"

    def ratio(top, bottom):
        return times(quotient(top, bottom, field))

    one = next((r for r in found.values() if r["variant"] == "workers: 1"), None)
    threads = next((r for r in found.values() if r["variant"].startswith("threads")), None)
    rows = [[r["variant"], cell(r), cell(r, field), ratio(one, r), ratio(r, threads)] for r in found.values()]
    header = [
        "",
        "Whole fit, seconds",
        "Iterations after the first",
        "Their speed-up",
        "Time ÷ that on threads",
    ]
    about = "k1024-d128 from the given start. Workers have one thread each, and keep the rows once read."
    return ["### Workers and threads", about, table(header, rows)] if rows else []


def compiling(records):
    rows = [
        [r["variant"], cell(r), cell(r, "second_fit_seconds")] for r in latest(records, "compile").values()
    ]
    about = "A fit of 5,000 × 32 in a new process. No other time above includes compiling."
    return ["### The first run", about, table(["Seconds", "First fit", "Second fit"], rows)] if rows else []


def tables(records):
    (machine,) = latest(records, "machine").values()
    backend = machine["backend"]
    versions = ", ".join(f"{name} {version}" for name, version in sorted(machine["versions"].items()))
    setting = (
        f"{machine['threads']} threads of {machine['processor']}, {backend['kernels']} kernels; {versions}."
    )
    if machine["blas"]:
        setting += f" The others' BLAS kernels: {' and '.join(machine['blas'])}."
    if machine["scale"] != 1:
        setting += f" **Only {machine['scale']:.1%} of each workload's rows.**"
    parts = [setting, *in_memory(records, "iterations"), *in_memory(records, "fit"), *hard_data(records)]
    text = "\n\n".join([*parts, *out_of_core(records), *scaling(records), *compiling(records)])
    return f"{text}\n\n{MIXED_RUNS} A ratio of times from different runs." if MIXED_RUNS in text else text


def plot(records, path):
    """Returns whether there was anything to draw."""
    from matplotlib.figure import Figure

    sections = {section: found for section in TITLES if (found := latest(records, section))}
    if not sections:
        return False
    picture = Figure(figsize=(10, 3.4 * len(sections)), layout="constrained")
    for axes, (section, found) in zip(
        picture.subplots(len(sections), squeeze=False)[:, 0], sections.items(), strict=True
    ):
        names = workloads_of(found)
        timed = {(name, peer): r["seconds"] for (name, _, peer), r in found.items() if "seconds" in r}
        peers = [peer for peer in LIBRARIES if any(key[1] == peer for key in timed)]
        for place, peer in enumerate(peers):
            done = {x: timed[name, peer] for x, name in enumerate(names) if (name, peer) in timed}
            positions = [x + 0.21 * (place - (len(peers) - 1) / 2) for x in done]
            color = f"C{list(LIBRARIES).index(peer)}"
            bars = axes.bar(positions, list(done.values()), 0.2, label=LIBRARIES[peer], color=color)
            axes.bar_label(bars, list(map(figure, done.values())), fontsize=7)
        axes.set(title=TITLES[section], yscale="log", ylabel="seconds (less is better)")
        axes.set_xticks(range(len(names)), names)
        axes.margins(y=0.12)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    picture.savefig(path, dpi=110)
    return True


def write_page(path, text):
    """Replace what lies between the two marks, or add it at the end."""
    page = path.read_text(encoding="utf-8") if path.exists() else "# Performance\n"
    before, marked, rest = page.partition(BEGIN)
    after = rest.partition(END)[2] if marked else "\n"
    path.write_text(f"{before.rstrip()}\n\n{BEGIN}\n\n{text}\n\n{END}{after}", encoding="utf-8")
