// Decoding of the animation data, and canvas rendering. Arrays are (trial, frame, part).

const MISSING_LEVEL = 65535, TRAIL_FRAMES = 5, LONG_TRAIL_FRAMES = 50, TWO_PI = 2 * Math.PI;

function decodeBase64(text) {
  const characters = atob(text), bytes = new Uint8Array(characters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = characters.charCodeAt(i);
  return bytes;
}

function dequantize({ low, high, levels }) {
  const packed = new Uint16Array(decodeBase64(levels).buffer), values = new Float64Array(packed.length);
  for (let i = 0; i < values.length; i++) values[i] = packed[i] === MISSING_LEVEL ? NaN : low + (packed[i] * (high - low)) / (MISSING_LEVEL - 1);
  return values;
}

function decodePayload(text) {
  const data = JSON.parse(text);
  for (const axis of data.axes) axis.values = dequantize(axis);
  for (const colouring of Object.values(data.colourings)) {
    colouring.index = decodeBase64(colouring.index);
    colouring.probability = decodeBase64(colouring.probability);
  }
  data.rows = new Uint16Array(decodeBase64(data.rows).buffer);
  data.latents = dequantize(data.latents);
  data.getOffset = (trial, frame) => (trial * data.time.length + frame) * data.parts.length;
  return data;
}

const getOpacity = (probability) => 0.1 + 0.9 * (probability / 255) ** 1.5;
const formatNumber = (value) => String(+value.toPrecision(6)).replace("-", "−");

function computeTicks(low, high, count) {
  const rawStep = (high - low) / count, power = 10 ** Math.floor(Math.log10(rawStep));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rawStep), values = [];
  for (let n = Math.ceil(low / step); n * step <= high && values.length < 40; n++) values.push(n * step);
  return values;
}

// Return a cleared context in CSS pixels, styled like the surrounding text.
function clearCanvas(canvas, { width, height, textColour, font }) {
  const ratio = window.devicePixelRatio || 1, [w, h] = [width, height].map((size) => Math.round(size * ratio));
  if (canvas.width !== w || canvas.height !== h) Object.assign(canvas, { width: w, height: h });
  const context = canvas.getContext("2d");
  context.setTransform(ratio, 0, 0, ratio, 0, 0);
  context.clearRect(0, 0, width, height);
  return Object.assign(context, { fillStyle: textColour, strokeStyle: textColour, font: `11px ${font}`, lineWidth: 1, textBaseline: "middle" });
}

function drawText(context, text, x, y, align, alpha = 0.65) {
  Object.assign(context, { textAlign: align, globalAlpha: alpha }).fillText(text, x, y);
}

// Return a function from frame position to an axis's [low, high]. It tracks the parts if they span a small range.
function makeAxisRange(data, axis, trial, follow) {
  const frames = data.frameCounts[trial], spans = [];
  for (let frame = 0; follow && frame < frames; frame++) {
    const finite = axis.values.subarray(data.getOffset(trial, frame), data.getOffset(trial, frame + 1)).filter(Number.isFinite);
    spans.push(finite.length ? [Math.min(...finite), Math.max(...finite)] : spans.at(-1) ?? [axis.low, axis.high]);
  }
  const meanSpan = spans.reduce((sum, [low, high]) => sum + high - low, 0) / frames, fullSpan = axis.high - axis.low;
  if (!follow || meanSpan > 0.6 * fullSpan || meanSpan < 1e-3 * fullSpan) return () => [axis.low, axis.high];
  const extent = Math.ceil(frames / 15);
  const smooth = spans.map((_, frame) => {
    const neighbours = spans.slice(Math.max(0, frame - extent), frame + extent + 1);
    return [0, 1].map((end) => neighbours.reduce((sum, span) => sum + span[end], 0) / neighbours.length);
  });
  return (position) => {
    const frame = Math.floor(position), [a, b] = [smooth[frame], smooth[Math.min(frame + 1, frames - 1)]];
    return a.map((end, i) => end + (position - frame) * (b[i] - end));
  };
}

function drawGrid(context, { width, height }, view, labels) {
  const [left, right, bottom, top] = [view.fromX(0), view.fromX(width), view.fromY(height), view.fromY(0)];
  context.beginPath();
  for (const value of computeTicks(left, right, width / 70)) {
    const x = view.x(value);
    context.moveTo(x, 0), context.lineTo(x, height - 34);
    if (x > 30 && x < width - 14) drawText(context, formatNumber(value), x, height - 26, "center", 0.5);
  }
  for (const value of computeTicks(bottom, top, height / 70)) {
    const y = view.y(value);
    if (y > height - 42 || y < 8) continue;
    context.moveTo(46, y), context.lineTo(width, y);
    drawText(context, formatNumber(value), 42, y, "right", 0.5);
  }
  context.globalAlpha = 0.07;
  context.stroke();
  drawText(context, labels[0], width / 2, height - 10, "center");
  context.save(), context.translate(10, height / 2), context.rotate(-TWO_PI / 4);
  drawText(context, labels[1], 0, 0, "center");
  context.restore();
}

function makeViewport([x0, x1], [y0, y1], { width, height }, equalAspect) {
  const scales = [(0.9 * (width - 56)) / (x1 - x0), (0.9 * (height - 64)) / (y1 - y0)];
  const [sx, sy] = equalAspect ? scales.map(() => Math.min(...scales)) : scales;
  const [cx, cy, mx, my] = [width / 2 + 20, height / 2 - 6, (x0 + x1) / 2, (y0 + y1) / 2];
  return {
    scale: sx,
    x: (value) => cx + (value - mx) * sx,
    y: (value) => cy - (value - my) * sy,
    fromX: (pixel) => mx + (pixel - cx) / sx,
    fromY: (pixel) => my - (pixel - cy) / sy,
  };
}

// For a single part, draw its positions in all trials, which the labels partition.
function drawPhaseSpace(canvas, box, data, { xAxis, yAxis, colouring }, view) {
  const context = clearCanvas(canvas, box);
  data.frameCounts.forEach((frames, trial) => {
    for (let i = data.getOffset(trial, 0); i < data.getOffset(trial, frames); i++) {
      context.fillStyle = colouring.colours[colouring.index[i]];
      context.globalAlpha = 0.55 * getOpacity(colouring.probability[i]);
      context.beginPath(), context.arc(view.x(xAxis.values[i]), view.y(yAxis.values[i]), 2, 0, TWO_PI), context.fill();
    }
  });
}

function drawParts(context, data, { xAxis, yAxis, colouring, trial, position, isSpatial, rings }, view) {
  const count = data.parts.length, frame = Math.floor(position), nearest = data.getOffset(trial, Math.round(position));
  const [now, next] = [frame, Math.min(frame + 1, data.frameCounts[trial] - 1)].map((index) => data.getOffset(trial, index));
  const interpolate = ({ values }, part) => values[now + part] + ((position - frame) * (values[next + part] - values[now + part]) || 0);
  const radius = isSpatial && data.radius ? data.radius * view.scale - 0.5 : Math.max(1.8, Math.min(8, 52 / Math.sqrt(count)));
  const trail = Math.min(frame + 1, count === 1 ? LONG_TRAIL_FRAMES : count > 200 || data.radius || !isSpatial ? 0 : TRAIL_FRAMES);
  const positions = data.parts.map((_, part) => [view.x(interpolate(xAxis, part)), view.y(interpolate(yAxis, part))]);

  Object.assign(context, { lineJoin: "bevel", lineWidth: 1.2, globalAlpha: 0.4 });
  if (isSpatial && data.pivots) {
    context.beginPath();
    context.moveTo(view.x(data.pivots[0]) - 24, view.y(0)), context.lineTo(view.x(data.pivots.at(-1)) + 24, view.y(0));
    data.pivots.forEach((pivot, part) => {
      const [x, y, top] = [...positions[part], view.y(0)], extent = 1 - radius / Math.hypot(x - view.x(pivot), y - top);
      context.moveTo(view.x(pivot), top), context.lineTo(view.x(pivot) + extent * (x - view.x(pivot)), top + extent * (y - top));
    });
    context.stroke();
  }
  // Several parts get one stroke each, for speed. A single part's trail is coloured per segment.
  const stride = count === 1 ? 1 : trail, getPastIndex = (age, part) => now - age * count + part;
  for (let part = 0; part < count; part++) {
    for (let oldest = trail - 1; oldest >= 0; oldest -= stride) {
      const recency = count === 1 ? 1 - oldest / trail : 0.25;
      Object.assign(context, { globalAlpha: recency, lineWidth: 1 + 2.5 * recency, strokeStyle: colouring.colours[colouring.index[getPastIndex(oldest - stride + 1, part)]] });
      context.beginPath();
      for (let age = oldest; age >= oldest - stride; age--)
        age < 0 ? context.lineTo(...positions[part]) : context.lineTo(view.x(xAxis.values[getPastIndex(age, part)]), view.y(yAxis.values[getPastIndex(age, part)]));
      context.stroke();
    }
  }
  context.lineWidth = Math.max(1.2, radius * 0.42);
  positions.forEach(([x, y], part) => {
    const ring = rings && data.colourings.class.index[nearest + part] === 1;
    context.globalAlpha = getOpacity(colouring.probability[nearest + part]);
    context[ring ? "strokeStyle" : "fillStyle"] = colouring.colours[colouring.index[nearest + part]];
    context.beginPath(), context.arc(x, y, ring ? radius - context.lineWidth / 2 : radius, 0, TWO_PI);
    ring ? context.stroke() : context.fill();
  });
  return positions;
}

// Rows are parts or, when there is only one part, trials.
function renderRaster(data, { colouring, trial }, frames) {
  const isSinglePart = data.parts.length === 1, rows = isSinglePart ? data.trials.length : data.parts.length;
  const image = new ImageData(frames, rows);
  const palette = colouring.colours.map((colour) => [1, 3, 5].map((start) => parseInt(colour.slice(start, start + 2), 16)));
  for (let row = 0; row < rows; row++) {
    const [rowTrial, part] = isSinglePart ? [row, 0] : [trial, data.rows[trial * rows + row]];
    for (let frame = 0; frame < data.frameCounts[rowTrial]; frame++) {
      const i = data.getOffset(rowTrial, frame) + part, pixel = 4 * (row * frames + frame);
      image.data.set(palette[colouring.index[i]], pixel);
      image.data[pixel + 3] = 255 * getOpacity(colouring.probability[i]) * (rowTrial === trial ? 1 : 0.7);
    }
  }
  const canvas = Object.assign(document.createElement("canvas"), { width: frames, height: rows });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// Draw the raster above the latents, on one time axis. Return the frame-to-pixel map and its inverse.
function drawTraces(canvas, box, data, state) {
  const context = clearCanvas(canvas, box), isSinglePart = data.parts.length === 1, { trial, mode } = state;
  const frames = isSinglePart ? data.time.length : data.frameCounts[trial], left = 12, width = box.width - 24;
  const split = Math.round(0.44 * box.height), bottom = box.height - 36, x = (frame) => left + ((frame + 0.5) / frames) * width;
  drawText(context, `The ${mode} of ${isSinglePart ? "the part in each trial" : "each part"}`, left, 14, "left", 0.8);
  drawText(context, "Latents, each scaled to its own range", left, split + 16, "left", 0.8);
  const [first, last] = [data.time[0], data.time[frames - 1]];
  for (const value of last > first ? computeTicks(first, last, width / 55) : [])
    drawText(context, formatNumber(value), x(((value - first) / (last - first)) * (frames - 1)), bottom + 10, "center", 0.5);
  drawText(context, data.timeLabel, box.width / 2, box.height - 10, "center");
  Object.assign(context, { globalAlpha: 1, imageSmoothingEnabled: false }).drawImage(renderRaster(data, state, frames), left, 26, width, split - 26);

  const latentClasses = [...new Set(data.latentClass)], rowHeight = (bottom - split - 28) / latentClasses.length, textColour = context.fillStyle;
  const showNames = rowHeight > 32, amplitude = rowHeight - (showNames ? 15 : 2);
  data.latentClass.forEach((classIndex, latent) => {
    const floor = split + 28 + rowHeight * (latentClasses.indexOf(classIndex) + 1) - 2, byObject = mode !== "class" && data.classes.length > 3;
    context.strokeStyle = byObject ? data.colourings.object.colours[(classIndex + 1) >> 1] : data.colourings.class.colours[classIndex && 2 - (classIndex % 2)];
    Object.assign(context, { globalAlpha: 0.85, lineWidth: rowHeight > 25 ? 1.3 : 0.8 }).beginPath();
    for (let frame = 0; frame < data.frameCounts[trial]; frame++)
      context.lineTo(x(frame), floor - amplitude * data.latents[(trial * data.time.length + frame) * data.latentClass.length + latent]);
    context.stroke();
  });
  context.fillStyle = textColour;
  if (showNames) latentClasses.forEach((classIndex, row) => drawText(context, data.classes[classIndex], left, split + 33 + rowHeight * row, "left", 0.6));
  return { x, frameAt: (pixel) => ((pixel - left) / width) * frames - 0.5 };
}
