// <animation-player>: the controls and timing of an animation. It writes the frame to a hidden Bokeh slider,
// whose callbacks can draw it. A subclass can draw in `render` instead.

class AnimationPlayer extends HTMLElement {
  frameRate = 14; // frames per second, at normal speed
  loops = false;

  connectedCallback() {
    if (!this.ui) this.setUp();
    this.intersectionObserver.observe(this);
    this.request = requestAnimationFrame((now) => this.advanceFrame(now));
  }

  disconnectedCallback() {
    this.intersectionObserver.disconnect();
    cancelAnimationFrame(this.request);
  }

  findElements(...names) {
    return Object.fromEntries(names.map((name) => [name, this.querySelector(`.${name}`)]));
  }

  setUp() {
    const ui = (this.ui = this.findElements("play", "scrub", "clock", "speed"));
    this.state = { position: 0 };
    ui.play.onclick = () => {
      if (this.state.position >= this.lastFrame) this.state.position = 0;
      this.setPlaying(!this.state.playing);
    };
    ui.scrub.oninput = () => this.seek(+ui.scrub.value);
    this.intersectionObserver = new IntersectionObserver((entries) => (this.visible = entries.at(-1).isIntersecting));
    this.reducedMotion = matchMedia("(prefers-reduced-motion: reduce)").matches;
    this.setPlaying(!this.reducedMotion);
  }

  get slider() {
    return (this.sliderModel ??= window.Bokeh?.documents.map((d) => d.get_model_by_id(this.dataset.slider)).find(Boolean));
  }

  get lastFrame() {
    return this.slider?.end ?? 0;
  }

  setPlaying(playing) {
    this.state.playing = playing;
    this.ui.play.setAttribute("aria-label", playing ? "Pause" : "Play");
    if (!playing) this.slider?.setv({ value: Math.round(this.state.position) }, { check_eq: false });
  }

  seek(frame) {
    this.state.position = Math.max(0, Math.min(frame, this.lastFrame));
    this.setPlaying(false);
    this.showFrame();
  }

  formatClock(frame) {
    return `${this.dataset.title} ${frame}`;
  }

  render(frame) {
    this.slider?.setv({ value: frame }, { sync: false });
  }

  showFrame() {
    const { ui } = this, frame = Math.round(this.state.position), clock = this.formatClock(frame);
    if (+ui.scrub.max !== this.lastFrame) ui.scrub.max = this.lastFrame;
    if (ui.clock.value !== clock) [ui.scrub.value, ui.clock.value] = [frame, clock];
    this.render(frame);
  }

  // Play from the start when Python has sent other frames, which it signals in the slider's tags.
  prepareFrame() {
    if (this.slider?.tags[0] === this.version) return;
    [this.version, this.state.position] = [this.slider.tags[0], this.reducedMotion ? this.lastFrame : 0];
    this.setPlaying(!this.reducedMotion);
    this.showFrame();
  }

  advanceFrame(now) {
    const { state } = this, elapsed = Math.min(now - (this.previousTime ?? now), 250) / 1000;
    this.request = requestAnimationFrame((timestamp) => this.advanceFrame(timestamp));
    // Drawing every frame would take a core from a fit.
    if (document.documentElement.hasAttribute("data-fitting") && now - this.previousTime < 240) return;
    this.previousTime = now;
    if (!this.visible) return;
    this.prepareFrame();
    if (!state.playing || !this.lastFrame || !elapsed) return;
    state.position += elapsed * this.frameRate * this.ui.speed.value;
    if (state.position > this.lastFrame && !this.loops) return this.seek(this.lastFrame);
    if (state.position > this.lastFrame) state.position = 0;
    this.showFrame();
  }
}

if (!customElements.get("animation-player")) customElements.define("animation-player", AnimationPlayer);
