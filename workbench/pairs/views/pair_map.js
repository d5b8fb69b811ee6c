// Draws the map and the chosen pair. Arrays are changed in place, so that nothing is sent back to Python.
const toTypedArray = (ArrayType, array) => new ArrayType(array.buffer, array.byteOffset, array.length)  // faster than Bokeh's own
const [left, right] = [toTypedArray(Float32Array, factors.data.left), toTypedArray(Float32Array, factors.data.right)]
const names = parcels.data.name, count = names.length, rank = left.length / count
const confidence = toTypedArray(Uint8Array, pairs.data.confidence)
// The menus list the current result's parcels and tasks. A pinned result may lack some.
const readMenu = (name) => menus[name].indices[Number(widgets[name].value)] ?? menus[name].fallback
const [target, source] = [readMenu("target"), readMenu("source")]

function computeCoupling(row, column) {
  let sum = 0
  for (let r = 0; r < rank; r++) sum += left[row * rank + r] * right[column * rank + r]
  return row === column ? 0 : sum
}

function findPartners() {
  const couplings = names.map((_, other) => [other, computeCoupling(target, other)])
  return couplings.sort((a, b) => Math.abs(b[1]) - Math.abs(a[1])).slice(0, layers.partners.get_length())
}

function drawMap() {
  // A pair's colour is computed when it first passes the threshold. 0 is transparent.
  const {map} = layers, image = toTypedArray(Uint32Array, map.data.image[0])
  const colourCache = (map.colours ??= new Uint32Array(count * count))
  const minConfidence = widgets.confidence.value, middle = (palette.length - 1) / 2
  for (let index = 0; index < count * count; index++) {
    if (confidence[index] >= minConfidence && !colourCache[index]) {
      const fraction = computeCoupling(Math.floor(index / count), index % count) / limit
      colourCache[index] = palette[Math.round(middle * (1 + Math.max(-1, Math.min(1, fraction))))]
    }
    image[index] = confidence[index] >= minConfidence ? colourCache[index] : 0
  }
  map.change.emit()
}

function setColumns(name, columns) {
  Object.assign(layers[name].data, columns)
  layers[name].change.emit()
}

function drawPair() {
  const {data} = series[readMenu("task")], steps = data.sd.length / count
  const getTrace = (name, parcel) => Array.from({length: steps}, (_, t) => data[name][parcel * steps + t])
  const predicted = getTrace("predicted", target), sd = getTrace("sd", target), time = Array.from(layers.target.data.x)
  const getEdge = (z) => predicted.map((mean, t) => mean + z * sd[t])
  setColumns("band", {x: [...time, ...time.toReversed()], y: [...getEdge(-z90), ...getEdge(z90).reverse()]})
  setColumns("predicted", {y: predicted})
  setColumns("target", {y: getTrace("observed", target)})
  setColumns("source", {y: getTrace("observed", source).map((value) => (source === target ? NaN : value))})
  setColumns("choice", {x: [source], y: [target]})
  const partners = findPartners(), formatSigned = (value) => (value < 0 ? "" : "+") + value.toFixed(3)
  setColumns("partners", {
    right: partners.map(([, value]) => Math.abs(value)),
    color: partners.map(([, value]) => colours[Number(value > 0)]),
  })
  setColumns("partner_names", {
    text: partners.map(([other, value]) => ` ${confidence[target * count + other]}%  ${names[other]} (${formatSigned(value)})`),
  })
  title.text = source === target ? names[target] : `${names[source]} → ${names[target]}: ` +
    `${computeCoupling(target, source).toFixed(3)}, confidence ${confidence[target * count + source]}%`
}

if (cb_obj.event_name === "tap") {
  const [row, column] = [Math.round(cb_obj.y), Math.round(cb_obj.x)]
  const pair = cb_obj.origin === matrix ? [row, column] : [target, findPartners()[row]?.[0]]
  const options = pair.map((index) => menus.target.indices.indexOf(index))
  if (!options.includes(-1)) [widgets.target.value, widgets.source.value] = options.map(String)
} else {
  if (![widgets.target, widgets.source, widgets.task].includes(cb_obj)) drawMap()
  if (cb_obj !== widgets.confidence) drawPair()
}
