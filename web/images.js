// Images for a message, as data: URLs.

// Every turn sends all of a conversation's images again, in a request of 32 MiB at most. So a large file is redrawn.
const MAX_BYTES_AS_IS = 4 * 2 ** 20;
const MAX_REDRAWN_SIDE = 4096;

const SIGNATURES = { "image/jpeg": /^\xff\xd8\xff/, "image/png": /^\x89PNG/, "image/webp": /^RIFF.{4}WEBP/s };

export const isImageUrl = (value) => typeof value === "string" && /^data:image\/(jpeg|png|webp);base64,[\w+/=]*$/.test(value);

// By its bytes, since a name may mislead. Undefined if it is no image that the server reads.
export async function imageType(file) {
  const start = String.fromCharCode(...new Uint8Array(await file.slice(0, 12).arrayBuffer()));
  return Object.keys(SIGNATURES).find((type) => SIGNATURES[type].test(start));
}

// Over white, as the server shows what is transparent.
function redrawn(bitmap) {
  const scale = Math.min(1, MAX_REDRAWN_SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = document.createElement("canvas");
  [canvas.width, canvas.height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

const dataUrl = (blob) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });

export async function readImage(file, type) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is a damaged image.`);
  });
  const url = file.size > MAX_BYTES_AS_IS ? redrawn(bitmap) : await dataUrl(file.slice(0, file.size, type));
  bitmap.close();
  return url;
}
