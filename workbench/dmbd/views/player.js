// <blanket-player>: the shared animation player, with this study's choices. rendering.js draws it.

const SECONDS_PER_TRIAL = 9, MIN_FRAME_RATE = 8, MAX_FRAME_RATE = 30; // rates are in data frames per second

class BlanketPlayer extends AnimationPlayer {
  static savedState = {}; // the state of the last player with `resume`
  static connected = new Set();
  loops = true;

  connectedCallback() {
    super.connectedCallback();
    BlanketPlayer.connected.add(this);
    this.choose(Object.assign({}, ...[this, ...this.peers].map((player) => player.choices)));
    for (const peer of this.peers.slice(0, 1)) this.follow(peer);
    this.resizeObserver.observe(this);
  }

  disconnectedCallback() {
    super.disconnectedCallback();
    BlanketPlayer.connected.delete(this);
    this.resizeObserver.disconnect();
  }

  get lastFrame() {
    return this.data.frameCounts[this.ui.trial.value] - 1;
  }

  // The other players of the same Bokeh document, such as a pinned result's, which show the same selection.
  get peers() {
    const isLinked = (player) => !player.data.resume && player.slider?.document;
    return [...BlanketPlayer.connected].filter((other) => other !== this && isLinked(this) && isLinked(other) === isLinked(this));
  }

  // What the user has chosen, by name. It outlasts a new fit and a change of tab.
  get choices() {
    return JSON.parse(this.slider?.tags[0] ?? "{}");
  }

  choose(changes) {
    const choices = { ...this.choices, ...changes };
    for (const player of [this, ...this.peers]) player.applyChoices(choices);
  }

  // A choice that this result lacks leaves the default.
  applyChoices(choices) {
    const { data, ui } = this, axisNames = data.axes.map(({ name }) => name);
    const findIndex = (names, name, fallback) => (names.includes(name) ? names.indexOf(name) : fallback);
    this.slider?.setv({ tags: [JSON.stringify(choices)] });
    ui.trial.value = findIndex(data.trials, choices.trial, 0);
    ui.xAxis.value = findIndex(axisNames, choices.xAxis, data.plane[0]);
    ui.yAxis.value = findIndex(axisNames, choices.yAxis, data.plane[1]);
    this.state.mode = choices.mode ?? this.state.mode;
    this.updateLayout();
  }

  setPlaying(playing) {
    super.setPlaying(playing);
    if (this.box) this.showFrame();
  }

  showFrame() {
    super.showFrame();
    for (const peer of this.peers) peer.follow(this);
  }

  // Take the leader's time as well, so that only one of them advances in each frame.
  follow(leader) {
    const { position, playing } = leader.state;
    this.state.position = Math.min((position * leader.data.stride) / this.data.stride, this.lastFrame);
    [this.previousTime, this.ui.speed.value] = [leader.previousTime, leader.ui.speed.value];
    super.setPlaying(playing);
    super.showFrame();
  }

  setUp() {
    const { payload } = this.findElements("payload"), data = (this.data = decodePayload(payload.textContent));
    payload.remove();
    super.setUp();
    const ui = Object.assign(this.ui, this.findElements("trial", "modes", "xAxis", "yAxis", "scatter", "traces", "cursor", "legend"));
    Object.assign(this.state, { mode: data.colourBy }, data.resume && BlanketPlayer.savedState);
    this.phaseSpaceCanvas = document.createElement("canvas");
    this.renderCount = 0;

    ui.trial.append(...data.trials.map((name, index) => new Option(`Trial ${name}`, index)));
    ui.trial.hidden = data.trials.length < 2;
    ui.trial.onchange = () => this.choose({ trial: data.trials[ui.trial.value] });
    for (const side of ["xAxis", "yAxis"]) {
      ui[side].append(...data.axes.map(({ name }, index) => new Option(name, index)));
      ui[side].onchange = () => this.choose({ [side]: data.axes[ui[side].value].name });
    }
    for (const button of ui.modes.children) button.onclick = () => this.choose({ mode: button.value });
    ui.traces.onpointerdown = ui.traces.onpointermove = (event) => event.buttons && this.seek(Math.round(this.timeline.frameAt(event.offsetX)));
    ui.scatter.onpointermove = (event) => this.updateTooltip(event.offsetX, event.offsetY);
    this.resizeObserver = new ResizeObserver(() => this.updateLayout());
    this.setPlaying(this.state.playing);
  }

  // Recompute everything that is constant between frames.
  updateLayout() {
    const { data, ui, state } = this, { color: textColour, fontFamily: font } = getComputedStyle(this);
    const box = (canvas) => ({ width: canvas.clientWidth, height: canvas.clientHeight, textColour, font });
    if (ui.scatter.clientWidth < 80) return;
    const isSpatial = data.spatial && +ui.xAxis.value === data.plane[0] && +ui.yAxis.value === data.plane[1];
    Object.assign(state, {
      trial: +ui.trial.value,
      xAxis: data.axes[ui.xAxis.value],
      yAxis: data.axes[ui.yAxis.value],
      colouring: data.colourings[state.mode],
      rings: data.rings && state.mode === "object",
      isSpatial,
    });
    this.frameRate = Math.max(MIN_FRAME_RATE, Math.min(this.lastFrame / SECONDS_PER_TRIAL, data.parts.length > 1 ? MAX_FRAME_RATE : 2 * MIN_FRAME_RATE));
    state.position = Math.min(state.position, this.lastFrame);
    this.updateLegend();
    this.box = box(ui.scatter);
    this.axisRanges = [state.xAxis, state.yAxis].map((axis) => makeAxisRange(data, axis, state.trial, isSpatial && data.parts.length > 11));
    this.timeline = drawTraces(ui.traces, box(ui.traces), data, state);
    if (data.parts.length === 1) drawPhaseSpace(this.phaseSpaceCanvas, this.box, data, state, this.getViewport());
    for (const button of ui.modes.children) button.setAttribute("aria-pressed", button.value === state.mode);
    super.showFrame();
  }

  // The legend: one entry for each class or object in use, and a class's roles side by side.
  updateLegend() {
    const { data, state: { colouring, mode, rings } } = this, entries = new Map();
    const used = new Set(colouring.index.filter((_, i) => colouring.probability[i]));
    colouring.names.forEach((name, groupIndex) => {
      const group = mode === "role" ? name.split(",")[0] : name;
      if (used.has(groupIndex)) entries.set(group, [...(entries.get(group) ?? []), { title: name, style: `background:${colouring.colours[groupIndex]}` }]);
    });
    if (rings) entries.set(data.colourings.class.names[1], [{ className: "ring" }]).set(data.colourings.class.names[2], [{ style: "background:currentColor" }]);
    this.ui.legend.replaceChildren(
      ...[...entries].map(([name, swatches]) => {
        const entry = document.createElement("span");
        entry.append(...swatches.map((properties) => Object.assign(document.createElement("i"), properties)), name);
        return entry;
      }),
    );
  }

  getViewport() {
    const { position, isSpatial } = this.state, margin = isSpatial ? this.data.radius : 0;
    const [xAxis, yAxis] = this.axisRanges.map((span) => span(position)).map(([low, high]) => [low - margin, high + margin]);
    return makeViewport(xAxis, yAxis, this.box, isSpatial);
  }

  render() {
    if (!this.box) return;
    const { data, ui, state, box } = this, context = clearCanvas(ui.scatter, box), view = this.getViewport();
    const label = ({ name }) => (data.units && name !== "part" ? `${name} (${data.units})` : name);
    drawGrid(context, box, view, [label(state.xAxis), label(state.yAxis)]);
    if (data.parts.length === 1) Object.assign(context, { globalAlpha: 1 }).drawImage(this.phaseSpaceCanvas, 0, 0, box.width, box.height);
    this.positions = drawParts(context, data, state, view);
    ui.cursor.style.transform = `translateX(${this.timeline.x(state.position)}px)`;
    this.renderCount += 1;
  }

  updateTooltip(x, y) {
    const { data, state } = this, part = this.positions?.findIndex(([px, py]) => Math.hypot(px - x, py - y) < 9) ?? -1;
    const { names, index, probability } = data.colourings.role, i = data.getOffset(state.trial, Math.round(state.position)) + part;
    this.ui.scatter.title = part < 0 ? "" : `Part ${data.parts[part]}: ${names[index[i]]} (${Math.round(probability[i] / 2.55)}%)`;
  }

  formatClock(frame) {
    return `t = ${formatNumber(this.data.time[frame])}`;
  }

  prepareFrame() {
    const { position, playing, mode } = this.state;
    if (this.box && getComputedStyle(this).color !== this.box.textColour) this.updateLayout(); // the theme has changed
    if (this.data.resume) BlanketPlayer.savedState = { position, playing, mode };
  }
}

if (!customElements.get("blanket-player")) customElements.define("blanket-player", BlanketPlayer);
